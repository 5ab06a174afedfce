from tests.support.random_runs import check_random_runs


def test_random_runs_are_whole_or_marked(tmp_path):
    check_random_runs(500, 0, tmp_path)
