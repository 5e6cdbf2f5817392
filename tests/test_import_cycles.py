"""The source has no import cycles, counting imports inside functions and under TYPE_CHECKING."""

from graphlib import TopologicalSorter

import grimp


def test_no_import_is_circular():
    graph = grimp.build_graph("greenroom", "greenroom_ray", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "greenroom.core.frame" in imports["greenroom.context"]
    # This raises CycleError, with the modules of a cycle.
    TopologicalSorter(imports).prepare()
