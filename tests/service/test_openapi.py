import os
import shutil
import subprocess

import pytest

from serving import Process

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path, require):
    require(shutil.which("schemathesis"), "needs schemathesis")
    examples = os.environ.get("CPMON_EXAMPLES", "50")
    with Process(tmp_path) as service:
        line = ["schemathesis", "run", f"{service.url}/openapi.json", "--checks", CHECKS]
        line += ["--max-examples", examples, "--seed", "0", "--request-timeout", "120"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
        print(done.stdout)
        assert done.returncode == 0, service.log.read_text()[-3000:]
        metrics = service.metrics()
    routes = ("calibrate", "predict", "record", "labels")
    assert all(metrics["cpmon_ingest_requests_total", "ok", route] > 0 for route in routes)
