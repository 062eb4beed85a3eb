def pytest_collection_modifyitems(items):
    """The watchdog's tests mostly wait for time-outs. Run last, they would leave the cores idle."""
    items.sort(key=lambda item: item.path.parent.name != "watchdog")
