from tests.llm.bench import bench, each_bench  # noqa: F401
