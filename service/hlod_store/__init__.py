"""Keeps artifacts, plans, jobs and the list of workers. Each has an interface, an embedded and a cluster form.

`Store` and `open_broker` choose the form from the settings.
"""

from hlod_store.factory import Broker, Store, open_broker

__all__ = ["Broker", "Store", "open_broker"]
