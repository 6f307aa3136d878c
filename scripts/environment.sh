# Source this from the repository's root, with a list of extras. It activates .venv, first making it if need be.
# PYTHON chooses the interpreter, and TORCH_REQUIREMENT the torch to install.
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
python -m pip install --quiet --disable-pip-version-check "${TORCH_REQUIREMENT:-torch}" --editable ".${1:+[$1]}"
