"""The package as a user gets it: from a wheel or a git URL, far from this checkout."""

import json
import subprocess
import sys
import venv

import pytest

from support import ROOT

pytestmark = pytest.mark.install


def run(*line, cwd):
    done = subprocess.run([str(word) for word in line], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_build_needs_no_extra_and_evals_need_only_local(tmp_path, source):
    url = f"git+file://localhost{ROOT}"  # pip takes a named requirement only with a host
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        url = next(tmp_path.glob("*.whl")).as_uri()
    venv.create(tmp_path / "env", with_pip=True)
    python, turnbudget = (tmp_path / "env" / "bin" / name for name in ("python", "turnbudget"))
    install = [python, "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]

    run(*install, f"turnbudget @ {url}", cwd=tmp_path)
    (sample,) = tmp_path.glob("env/lib/*/site-packages/turnbudget/fixtures/agent.json")
    built = run(turnbudget, "build", sample, "--budget=2500", "--policy=mask", "--json", cwd=tmp_path)
    assert json.loads(built)["ledger"]["outcome"] == "fits"
    refused = subprocess.run([turnbudget, "eval", "run"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 1 and "local" in refused.stderr and "Traceback" not in refused.stderr

    run(*install, f"turnbudget[local] @ {url}", cwd=tmp_path)
    run(turnbudget, "eval", "run", "--settings=retrieval:128", "--out=report.json", cwd=tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["summary"][0]["exact"] > 0
