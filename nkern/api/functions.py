"""The declared functions of `nk` itself. `nkern/__init__.pyi` imports them from here."""

from nkern.api.namespaces import attach

attach(globals(), "")
