from proxy.main import serve

serve(0, 1)
