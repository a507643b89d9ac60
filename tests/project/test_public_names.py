import gbtrees


def test_completion_offers_no_internal_module():
    for module in (gbtrees, gbtrees.ops, gbtrees.embedding, gbtrees.mlflow):
        assert [name for name in dir(module) if name[0] != "_"] == sorted(module.__all__)
