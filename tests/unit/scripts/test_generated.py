from scripts.generate import ROOT, generated_files


def test_generated_files_are_current():
    files = generated_files()
    stale = [
        str(path.relative_to(ROOT))
        for path, text in files.items()
        if not path.exists() or path.read_text() != text
    ]
    assert ROOT / "charts/mptj/files/crd.yaml" in files
    assert not stale, "run `make generate`"
