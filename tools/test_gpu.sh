#!/usr/bin/env bash
# The tests marked `gpu`, with the torch that this Python has. Nothing is installed into it.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
  echo "$python has no torch that sees a GPU: name another with \`make test-gpu PYTHON=...\`" >&2
  exit 2
fi

"$python" -m venv --clear --without-pip .venv-gpu
packages=$(.venv-gpu/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# Without the standard library: pip hides from a build all that a .pth file names.
path='import sys; print(*filter(None, sys.path), sep="\n")'
"$python" -c "$path" | grep -vxFf <("$python" -I -S -c "$path") >"$packages/torch.pth"
source=()
if [ -d wheels ]; then
  source=(--no-index --find-links wheels)
fi
"$python" -m pip --python .venv-gpu/bin/python install -q "${source[@]}" -e '.[test-gpu]'

# A waiting rank spins, so each job is given four cores.
workers=$(($(nproc) / 4))
.venv-gpu/bin/python -m pytest -q -m gpu -n "$((workers < 4 ? workers : 4))" --dist loadgroup tests/gpu "$@"
