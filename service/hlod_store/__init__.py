"""Artifacts, plans, jobs and the roster of workers. Each has a small interface, an embedded form and a cluster form.

`Store` and `open_broker` choose the form from the settings.
"""

from hlod_store.factory import Broker, Store, open_broker

__all__ = ["Broker", "Store", "open_broker"]
