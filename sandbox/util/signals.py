"""The signals that the launcher forwards to a command. The fork server's client imports this on every start."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    import signal
else:  # The built-in modules load much faster than their wrappers.
    import _signal as signal
    import posix as os

FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT),
)


def stop_like_ctrl_z() -> None:
    """Stop this process with SIGTSTP, and send it SIGCONT once it runs again.

    In an orphaned process group, which no shell would resume, the kernel ignores SIGTSTP. SIGSTOP would hang there.
    """
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
    os.kill(os.getpid(), signal.SIGCONT)
