"""The container's seccomp profile.

A custom profile replaces Docker's default and cannot be stacked on it. So this one is an allowlist of
calls that Docker allows to a container with no capabilities, minus the denials in `seccomp.GROUPS`.
"""

import errno
import json
from collections.abc import Iterator
from functools import cache

from sandbox.backends import seccomp

_ALLOWED = {
    "files": """access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
        fadvise64 fallocate fchdir fchmod fchmodat fchown fchownat fcntl fdatasync flock fstat fstatfs fsync ftruncate
        futimesat getcwd getdents getdents64 ioctl lchown link linkat lseek lstat mkdir mkdirat mknod mknodat
        newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead
        readlink readlinkat readv rename renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat
        sync sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes vmsplice write writev""",
    "attributes": """fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr lremovexattr
        lsetxattr removexattr setxattr""",
    "waiting": """epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex
        futex_waitv inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents
        io_pgetevents io_setup io_submit pause poll ppoll pselect6 select""",
    "memory": """brk madvise membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap msync munlock
        munlockall munmap pkey_alloc pkey_free pkey_mprotect""",
    "processes": """arch_prctl capget capset clone execve execveat exit exit_group fork get_robust_list getcpu getpgid
        getpgrp getpid getppid getpriority getrandom getrlimit getrusage getsid gettid ioprio_get ioprio_set
        landlock_add_rule landlock_create_ruleset landlock_restrict_self pidfd_open prctl prlimit64 process_vm_readv
        process_vm_writev ptrace restart_syscall rseq sched_get_priority_max sched_get_priority_min sched_getaffinity
        sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr
        sched_setparam sched_setscheduler sched_yield seccomp set_robust_list set_tid_address setpgid setpriority
        setrlimit setsid sysinfo uname vfork wait4 waitid""",
    "users": """getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid setgroups
        setregid setresgid setresuid setreuid setuid""",
    "signals": """kill pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
        rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 tgkill tkill""",
    "time": """adjtimex alarm clock_adjtime clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep
        setitimer time timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
        timerfd_gettime timerfd_settime times""",
    "sockets": """accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
        sendmmsg sendmsg sendto setsockopt shutdown socket socketpair""",
    "messages": """mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd
        semctl semget semop semtimedop shmat shmctl shmdt shmget""",
}
_PERSONALITIES = (0, 0xFFFFFFFF)  # PER_LINUX, and the query for the current personality.

# The calls that give a file its mode, and which argument that is. `open` has its flags in the one before.
_MODE_ARGUMENTS = {
    "chmod": 1,
    "fchmod": 1,
    "fchmodat": 2,
    "creat": 1,
    "mknod": 1,
    "mknodat": 2,
    "open": 2,
    "openat": 3,
}
_SET_ID, _CREATING = 0o6000, 0o20000100  # S_ISUID and S_ISGID; O_TMPFILE's own bit and O_CREAT.


@cache
def profile(*, forbids_set_id: bool = False) -> str:
    denials = [denial for group in seccomp.GROUPS.values() for denial in group]
    names = {name for group in _ALLOWED.values() for name in group.split()}
    unimplemented = sorted({denial.syscall for denial in denials if denial.error == errno.ENOSYS})
    if forbids_set_id:
        names -= {*_MODE_ARGUMENTS, "openat2"}
        unimplemented.append("openat2")  # Its mode is behind a pointer.
    rules: list[dict[str, object]] = [
        {"names": sorted(names - {denial.syscall for denial in denials}), "action": "SCMP_ACT_ALLOW"},
        {"names": unimplemented, "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS},
        *(_allow_if("personality", 0, 0xFFFFFFFF, value) for value in _PERSONALITIES),
    ]
    for name, argument in _MODE_ARGUMENTS.items() if forbids_set_id else ():
        rules.append(_allow_if(name, argument, _SET_ID, 0))
        if name.startswith("open"):
            rules.append(_allow_if(name, argument - 1, _CREATING, 0))
    for name in sorted(names & {denial.syscall for denial in denials}):
        conditions = [denial.when for denial in denials if denial.syscall == name and denial.when]
        if name == "clone":
            rules.append(_allow_if(name, 0, sum(flag for _, flag, _ in conditions), 0))
        elif name == "socket":
            rules += [_allow_if(name, 0, 0xFFFFFFFF, family) for family in seccomp.ALLOWED_FAMILIES]
        elif conditions:
            rules += [
                _allow_if(name, conditions[0][0], *condition)
                for condition in masks_excluding({value for *_, value in conditions})
            ]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules})


def masks_excluding(
    values: set[int], bit: int = 31, mask: int = 0, prefix: int = 0
) -> Iterator[tuple[int, int]]:
    """(mask, value) pairs that together match every 32-bit number except `values`.

    A seccomp rule cannot compare one argument twice, so it cannot say "neither A nor B".
    """
    if not values:
        yield mask, prefix
    elif bit >= 0:
        for side in (0, 1 << bit):
            rest = {value for value in values if value & (1 << bit) == side}
            yield from masks_excluding(rest, bit - 1, mask | 1 << bit, prefix | side)


def _allow_if(name: str, argument: int, mask: int, value: int) -> dict[str, object]:
    condition = {"index": argument, "value": mask, "valueTwo": value, "op": "SCMP_CMP_MASKED_EQ"}
    return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}
