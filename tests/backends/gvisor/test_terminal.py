def test_ctrl_c_is_a_key_in_raw_mode_and_otherwise_only_a_signal(gvisor_env):
    source = """
import os, time, tty
try: print("cooked", flush=True); [time.sleep(0.05) for _ in range(999)]
except KeyboardInterrupt: print("signal", flush=True)
print("line", repr(input()))
tty.setraw(0); print("raw", flush=True)
print("keys", b"".join(os.read(0, 1) for _ in range(4)).hex())
"""
    terminal = gvisor_env.terminal(*gvisor_env.exec_args("python3", "-c", source))
    for shown, keys in (("cooked", "\x03"), ("signal", "a\n"), ("line 'a'", ""), ("raw", "\x03b\x1a\x1c")):
        terminal.expect(shown)
        terminal.type(keys)
    terminal.expect("keys 03621a1c")
    assert terminal.wait() == 0
