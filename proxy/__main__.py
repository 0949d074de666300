from .main import serve

serve(0, 1)
