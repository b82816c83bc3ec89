import pytest


@pytest.fixture
def calls(monkeypatch):
    """Count the calls of a module's function."""

    def count(module, name):
        seen, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: seen.append(arguments) or function(*arguments))
        return seen

    return count
