#!/bin/sh
# On a machine with a GPU: the tests that use it, with one stream, with three, in unified memory
# and inside a host scope. Arguments go to pytest; MODES="plain host" picks some of the four.
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
"$python" -c 'import tilewise as tw; print(tw.compute.cuda.describe())' || exit
status=0
for mode in ${MODES:-plain streams unified host}; do
    echo "== $mode"
    TILEWISE_TEST_MODE=$mode "$python" -m pytest -q --gpu-only "$@" || status=1
done
exit $status
