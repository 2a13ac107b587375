#!/bin/sh
# Runs the quick tests on the oldest torch that nibbletune supports, in an environment of its own.
# That torch is a download of several GB, which is why `make test` leaves this out.
set -eu
cd "$(dirname "$0")/.."
environment=${1:-build/oldest-torch}

python3 -m venv "$environment"
"$environment/bin/pip" install --quiet 'torch==2.6.0' hypothesis pytest .
"$environment/bin/pytest" -q --ignore tests/interop --ignore tests/examples -k 'not emulated'
