"""Each backend turns a spec into an inspectable plan, and a plan into processes."""
