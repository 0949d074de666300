"""Which calls run, which need a question and which are refused."""
