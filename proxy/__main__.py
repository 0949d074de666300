import sys

from .main import serve_in_container

serve_in_container(with_addons="addons" in sys.argv[1:])
