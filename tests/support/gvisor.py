"""What tests of the gVisor backend need: runsc, a way to see into gVisor, and the part of the suite that CI runs."""

import re
from contextlib import suppress
from pathlib import Path

FOLDER = (Path(__file__).parents[2] / ".tools/gvisor/bin").resolve()  # From scripts/get-runsc.
# Every other test with `backend_env` is slow on gVisor.
CORE = set(
    """
    test_the_workspace_keeps_its_path_and_its_files_belong_to_the_user
    test_hidden_files_and_folders_cannot_be_read_or_moved_into_view
    test_a_host_socket_is_refused_even_in_a_granted_folder
    test_only_chosen_variables_enter
    test_an_answer_that_the_origin_breaks_off_does_not_end_as_a_whole_one_would
    test_hooks_and_config_cannot_be_changed_or_swapped
    test_a_guard_holds_or_the_run_stops_when_the_host_replaces_the_file
    test_a_run_under_review_changes_nothing_until_it_is_applied
    test_a_secret_reaches_only_its_host_and_never_the_sandbox
    test_the_hosts_own_ports_are_closed_unless_named
    test_a_client_that_ignores_the_proxy_obeys_the_same_rules
    test_ports_are_mapped_published_later_and_withdrawn
    test_streams_carry_any_bytes_and_stay_apart
    test_one_large_write_to_stdout_or_stderr_arrives_whole
    test_one_large_write_to_a_file_or_socket_arrives_whole
    test_a_closed_pipe_ends_the_writer
    test_nothing_outlives_a_killed_launcher
    test_a_shell_has_job_control
    test_size_and_ctrl_c_reach_a_program_on_a_terminal
    test_a_command_takes_input_folder_and_variables
    test_dangerous_calls_are_refused_and_similar_safe_ones_are_not
    test_there_are_no_capabilities_and_no_way_to_gain_them
    test_the_process_limit_holds
    test_root_has_the_network_rules_and_cannot_lift_a_guard
    test_each_command_can_have_its_own_user
    """.split()
)
_MAX_STACK_BYTES = 8 << 20


def use(env, monkeypatch):
    env.backend, env.settings, env.flags = "gvisor", {"backend": "gvisor"}, ["--backend", "gvisor"]
    env.environ["PATH"] += f":{FOLDER}"
    monkeypatch.setenv("PATH", env.environ["PATH"])
    return env


def stands_for(process, marker):
    """Whether this is the host's stub for a process in gVisor with `marker` among its arguments.

    The stub has that process's memory, and on its stack the variables follow the arguments.
    """
    if process.info["name"] != "exe" or any(process.info["cmdline"] or ()):
        return False
    arguments = re.compile(rb"\x00%s\0(?:[^\0]+\0){0,8}?\w+=[^\0]*\0\w+=" % re.escape(marker.encode()))
    with suppress(OSError), open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            if "runsc-memory" in line and "x" not in line.split()[1] and end - start <= _MAX_STACK_BYTES:
                memory.seek(start)
                if arguments.search(memory.read(end - start)):
                    return True
    return False
