"""The browser viewer, the live page and the HTTP API."""

from endolens.server.access_control import AccessPolicy
from endolens.server.app import create_app
from endolens.server.lifecycle import install_stop_handlers, run_server
from endolens.server.live_app import create_live_app
from endolens.server.request_limiter import RequestLimits

__all__ = ["AccessPolicy", "RequestLimits", "create_app", "create_live_app", "install_stop_handlers", "run_server"]
