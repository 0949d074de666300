def main() -> None:
    import site

    site.main()
    from sandbox.cli.main import main

    main()
