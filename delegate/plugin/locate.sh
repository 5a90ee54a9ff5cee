# Finds the Python that the library $1 is installed for. Writes its program and its libpython to descriptor $2.
describe='
import os, sys, sysconfig
name = sysconfig.get_config_var("INSTSONAME")
if name.endswith(".a"):  # The program is linked statically, but conda ships a shared library too.
    name = name[:-2] + ".so.1.0"
paths = (os.path.join(folder, name) for folder in (sys.base_prefix + "/lib", sysconfig.get_config_var("LIBDIR")))
os.write(int(sys.argv[1]), os.fsencode(sys.executable + "\0" + next(filter(os.path.exists, paths), name) + "\0"))'

fallback=python3
for library in "$1" "$(readlink -f "$1")"; do
    case $library in
    */lib*/python3.*/*-packages/neonlite/delegate/plugin/*)
        versioned=${library%/*-packages/neonlite/*}
        fallback=${versioned##*/}
        python=${versioned%/*/*}/bin/$fallback ;;
    */delegate/plugin/*)
        python=${library%/delegate/plugin/*}/.venv/bin/python ;;
    esac
    [ -x "$python" ] && break
    python=
done
exec "${NEONLITE_PYTHON:-${python:-$fallback}}" -I -c "$describe" "$2"
