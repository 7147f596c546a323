#!/usr/bin/env bash
# Install the wheel, then the git URL, as a user would: each must run the demo outside the checkout, without torch.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv env
env/bin/pip wheel -q --no-deps -w wheel "$checkout"
test "$(wc -c < wheel/*.whl)" -lt 60000000  # the wheel's size limit, in bytes
for source in wheel/*.whl "git+file://$checkout"; do
    env/bin/pip install -q "$source"
    env/bin/python -c "import importlib.util as u; assert not u.find_spec('torch')"
    env/bin/endolens demo -o demo
    test "$(wc -l < demo/tracks.csv)" -eq 2  # the header and the polyp
    env/bin/pip uninstall -q -y endolens
    rm -r demo
done
