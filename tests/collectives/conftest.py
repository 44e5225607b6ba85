def pytest_collection_modifyitems(items):
    """One rank cannot disagree with itself, or face another side. Those cases do not exist, so they are no skips."""
    items[:] = [
        item for item in items if not item.get_closest_marker("several_ranks") or item.callspec.params["job"][1] > 1
    ]
