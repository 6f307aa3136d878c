# Source this from the repository's root, with a list of extras. It activates .venv, first making it if need be.
# PYTHON chooses the interpreter, and TORCH_REQUIREMENT the torch to install.
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
# Installing takes seconds even where there is nothing to do, so it is done once for each set of requirements.
requirements=$({ cat pyproject.toml; echo "$PWD ${1:-} ${TORCH_REQUIREMENT:-}"; } | cksum | tr ' ' -)
if [ ! -e ".venv/installed-$requirements" ]; then
    python -m pip install --quiet --disable-pip-version-check "${TORCH_REQUIREMENT:-torch}" --editable ".${1:+[$1]}"
    touch ".venv/installed-$requirements"
fi
