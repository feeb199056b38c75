"""What import-linter's contracts cannot say."""

import grimp

PACKAGES = (
    "tritoncore",
    "tritoncore_frontends",
    "tritoncore_onnx",
    "tritoncore_python",
    "tritoncore_tensorrt",
    "tritoncore_transformers",
)


def test_no_import_circle_has_more_than_three_files():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)  # Type-only imports count too.
    reach = {module: graph.find_upstream_modules(module) for module in graph.modules}
    circles = {
        frozenset({module, *(other for other in others if module in reach[other])})
        for module, others in reach.items()
    }
    assert [sorted(circle) for circle in circles if len(circle) > 3] == []
