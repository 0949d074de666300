def test_a_folder_that_may_conceal_a_hard_link_is_hidden(env, unprivileged):
    env.host("mkdir -p a/b/c/d/e; touch .env; chmod 0 a/b/c/d/e")
    source = "print(json.dumps(make_plan().mounts.covering(os.path.abspath('a/b/c/d/e')).access))"
    assert unprivileged(source) == "write"
    env.host("ln .env other")
    assert unprivileged(source) == "hide"
