"""Hides from Slackwater's modules the parts of the standard library that Windows lacks.

A .pth file imports it. Other libraries still see those parts, since on Linux they have to use them.
"""

import builtins
import re
import types
import warnings

MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"}
NAMES = {
    "os": r"fork|.*chown|fchmod|get(e?[ug]id|pgid|pgrp|loadavg)|set(sid|pgid)|killpg|nice|uname|sched_.*|statvfs|"
    r"sysconf|register_at_fork|fdatasync|pread|pwrite|posix_.*|mkfifo|lockf|O_(NONBLOCK|DIRECTORY|NOFOLLOW|CLOEXEC)",
    "signal": r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$).*|alarm|pause|[gs]etitimer|pthread_.*|sig(?!nal$).*",
    "socket": r"AF_UNIX|SO_REUSEPORT|MSG_DONTWAIT|send_fds|recv_fds",
}
_real_import = builtins.__import__


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    ours = (globals or {}).get("__name__", "").startswith("slackwater.")
    if ours and name in MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = _real_import(name, globals, locals, fromlist, level)
    if not (ours and name in NAMES):
        return module
    return types.SimpleNamespace(
        **{key: value for key, value in vars(module).items() if not re.fullmatch(NAMES[name], key)}
    )


builtins.__import__ = _import
# Windows does not default to UTF-8. This takes effect with PYTHONWARNDEFAULTENCODING.
warnings.filterwarnings("error", category=EncodingWarning, module=r"slackwater\.")
