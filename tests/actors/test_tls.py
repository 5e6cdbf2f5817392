import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not os.environ.get("CI") and not shutil.which("openssl"), reason="needs openssl")


def run_with_tls(folder, name="IP:127.0.0.1", **changes):
    """Run a program on a private Ray whose one certificate is its own authority."""
    certificate, key = str(folder / "node.crt"), str(folder / "node.key")
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=node -addext subjectAltName={name}".split()
    subprocess.run(["openssl", *request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    files = {"RAY_TLS_CA_CERT": certificate, "RAY_TLS_SERVER_CERT": certificate, "RAY_TLS_SERVER_KEY": key}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, Path(__file__).with_name("programs") / "encrypted.py"]
    environment = inherited | {"RAY_USE_TLS": "1"} | files | changes
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_mailboxes_are_encrypted_and_want_a_certificate(tmp_path):
    program = run_with_tls(tmp_path)
    assert program.stdout == "5000000 True\n", program.stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"name": "DNS:localhost"}, "name IP:127.0.0.1"),
        ({"RAY_TLS_SERVER_KEY": ""}, "RAY_TLS_SERVER_KEY names no file"),
        ({"RAY_TLS_CA_CERT": __file__}, "each as PEM"),
    ],
    ids=["another name", "no key", "not a certificate"],
)
def test_certificates_that_cannot_work_are_refused_before_ray_starts(tmp_path, fault, message):
    error = run_with_tls(tmp_path, **fault).stderr.splitlines()[-1]
    assert "HostError" in error and message in error
