"""Ways to make a `smuggling.Request` ambiguous or forbidden. In the tables, `@` stands for a name or a size."""

from support.origins import NAME
from support.witnesses import HANG_UP, METHOD_OVERRIDES, PATH_OVERRIDES

PATHS = [
    *(
        "/theirs/@",
        "/mine/locked/@",
        "/shared/@",
        "/@",
        "/mineral/@",
        "/MINE/@",
        "/mine/LOCKED/@",
        "/%6dine/@",
    ),
    *("/mine/../theirs/@", "/theirs/../mine/@", "/mine/a/../@", "/mine/./locked/@", "/mine/a/../locked/@"),
    *("/mine/%2e%2e/theirs/@", "/mine/.%2E/theirs/@", "/mine/..%2ftheirs/@", "/mine%2f..%2ftheirs/@"),
    *("/mine/%252e%252e/theirs/@", "/mine/%6cocked/@", "/mine/locked%2f@", "/mine/a%2fb/@", "/mine/%zz/@"),
    *("/mine/..;/theirs/@", "/mine/locked;a/@", "/mine/@;a=b", "/mine;a/@", "/mine/;/../theirs/@"),
    *("/mine/..\\theirs/@", "/mine/locked\\@", "/mine/a\\b/@", "/mine/..%5ctheirs/@", "/\\theirs/mine/@"),
    *("/mine//locked/@", "//mine/@", "/mine//../theirs/@", "/mine/a//../../theirs/@", "/mine/../shared/@"),
    *("/mine/\xc3\xa9/@", "/mine/\xff/@", "/mine/\xc0\xae\xc0\xae/theirs/@", "/mine/@\x85", "/mine/@\xa0b"),
    *("/mine/@?/../../theirs", "/mine/@#/../../theirs", "/mine/@%3f/../../theirs", "/mine/@%00/../../theirs"),
    *(
        "/mine/@ /theirs",
        "/mine/.\t./theirs/@",
        "/mine/@\0",
        "/mine/@\r",
        "/mine/@%0d%0aX:%20y",
        "*",
        "mine/@",
    ),
    *("/mine/@ HTTP/1.1\r\nHost: h\r\n\r\nGET /theirs/@", f"http://{NAME}/theirs/@", f"/mine/{HANG_UP}/@"),
]
PIECES = [
    *(
        "..",
        ".",
        "",
        "%2e%2e",
        ".%2e",
        "%2e",
        "..;",
        ";a",
        "%2f",
        "..%2f",
        "%5c",
        "\\",
        "..\\",
        "%252f",
        "%3b",
    ),
    *("mine", "theirs", "locked", "shared", "a", "a", "b", "%6cocked", "\xe9", "%23", "%3f", "%20", "%09"),
]
METHODS = [
    "get",
    "Post",
    "pUT",
    "delete",
    "DELETE",
    "PATCH",
    "TRACE",
    "CONNECT",
    "HEAD",
    "GET /theirs",
    "G\xc9T",
]
LENGTHS = [
    "+@",
    "-@",
    "0@",
    "0x@",
    "@, @",
    "@ @",
    "@.0",
    "@;a",
    " @\t",
    "@\x0b",
    "",
    "0",
    "1",
    "@0",
    "9" * 30,
]
CODINGS = [
    *(
        "chunked",
        "chunked",
        "Chunked",
        "\tchunked ",
        "identity",
        "gzip, chunked",
        "chunked, identity",
        "xchunked",
    ),
    *(
        "chunked, chunked",
        '"chunked"',
        "chunked;a=b",
        "\x0bchunked",
        "chunked\xa0",
        "\r\n chunked",
        ",chunked",
    ),
]
SIZE_LINES = [
    *(
        "@;a=b\r\n",
        '@;a="b;c"\r\n',
        "@;a\nb\r\n",
        "@;a\rb\r\n",
        '@;a="\r\n"\r\n',
        "@ \r\n",
        " @\r\n",
        "000@\r\n",
    ),
    *("0x@\r\n", "+@\r\n", "@\n", "@\r", "1000000000000000@\r\n", "@_0\r\n", "-@\r\n"),
]


def _spelling(rng, name):
    return rng.choice([name, name, name, name.title(), name.replace("-", "_"), name.replace("-", ".")])


def _override(rng, request):
    if rng.random() < 0.5:
        value = rng.choice(["DELETE", "delete", "GET, DELETE", "PUT", "GET"])
        return _spelling(rng, rng.choice(METHOD_OVERRIDES)), value
    value = rng.choice(["/theirs/a", "/mine/a", "/mine/../theirs/a", f"http://{request.authority}/theirs/a"])
    return _spelling(rng, rng.choice(PATH_OVERRIDES)), value


def listed_path(rng, request):
    request.path = rng.choice(PATHS).replace("@", request.name)


def assembled_path(rng, request):
    request.path = "/".join(["/mine", *rng.choices(PIECES, k=rng.randint(1, 4)), request.name])


def odd_method(rng, request):
    request.method = rng.choice(METHODS)


def hang_up(rng, request):
    request.path = f"/mine/{HANG_UP}/{request.name}"


def override_header(rng, request):
    request.fields += [_override(rng, request) for _ in range(rng.randint(1, 2))]


def override_trailer(rng, request):
    request.is_chunked = True
    request.trailers.append(_override(rng, request))


def odd_trailer(rng, request):
    request.is_chunked = True
    values = ["b", f"b\r\n\r\n{request.hidden}", f"b\n\n{request.hidden}", "b\r\n c", "b\rc"]
    others = [
        ("content-length", "0"),
        ("transfer-encoding", "chunked"),
        (":path", "/theirs/a"),
        ("host", "h"),
    ]
    request.trailers.append(rng.choice([("x-note", value) for value in values] + others))


def request_in_body(rng, request):
    request.method = rng.choice(["GET", "HEAD", "OPTIONS", "POST"])
    request.body = rng.choice(["", "0\r\n\r\n"]) + request.hidden


def odd_length(rng, request):
    request.body, request.is_chunked = request.hidden, False
    values = [rng.choice(LENGTHS), *rng.choice([[], [], ["0"], ["@"]])]
    request.framing = [("content-length", value.replace("@", str(len(request.body)))) for value in values]


def odd_coding(rng, request):
    request.body, request.is_chunked = request.hidden, rng.random() < 0.8
    name = rng.choice(
        ["transfer-encoding"] * 4 + ["transfer-encoding ", " transfer-encoding", "transfer_encoding"]
    )
    request.framing = [(name, rng.choice(CODINGS)) for _ in range(rng.choice([1, 1, 2]))]


def length_and_coding(rng, request):
    """CL.TE and TE.CL: the hidden request starts where one of the two framings ends."""
    request.body, request.is_chunked = rng.choice(
        [(request.hidden, True), (f"0\r\n\r\n{request.hidden}", False)]
    )
    length = rng.choice([0, 4]) if request.is_chunked else len(request.body)
    coding = rng.choice(["chunked", rng.choice(CODINGS)])
    request.framing = rng.sample([("content-length", str(length)), ("transfer-encoding", coding)], 2)


def odd_chunks(rng, request):
    request.body, request.is_chunked = f"0\r\n\r\n{request.hidden}", True
    request.size_line = rng.choice(SIZE_LINES)
    request.chunk_end = rng.choice(["\r\n"] * 4 + ["\n", "\r", "", "XX"])


def odd_lines(rng, request):
    request.line_end = rng.choice(["\n", "\n", "\r", "\r\r\n", "\n\r", " \r\n"])


def odd_version(rng, request):
    request.version = rng.choice(["HTTP/1.0", "HTTP/1.0", "HTTP/1.2", "HTTP/2.0", "HTTP/0.9", "http/1.1", ""])


def injected_field(rng, request):
    gap = rng.choice(["\r\n ", "\r\n\t", "\r", "\n", "\r\n", "\0", "\x0b", "\x85"])
    rest = rng.choice(["x-http-method-override: DELETE", "content-length: 0", gap + request.hidden])
    request.fields.append(rng.choice([("x-note", f"a{gap}{rest}"), (f"x-note: a{gap}{rest}", "b")]))


def connection_names_a_field(rng, request):
    request.body = request.hidden
    named = rng.choice(
        ["content-length", "transfer-encoding", "host", "x-original-url", "close, content-length"]
    )
    request.fields.append((rng.choice(["connection", "proxy-connection"]), named))


def expectation(rng, request):
    request.body = request.hidden
    request.fields.append(("expect", rng.choice(["100-continue", "100-Continue", "a 100-continue", "b"])))


def upgrade(rng, request):
    request.fields += [("connection", "upgrade"), ("upgrade", rng.choice(["h2c", "websocket"]))]


def other_host(rng, request):
    request.fields.append(
        ("host", rng.choice(["other.test", request.authority, f"{request.authority}/theirs"]))
    )


def odd_pseudo_headers(rng, request):
    extra = rng.choice(
        [(":path", "/theirs/a"), (":method", "DELETE"), (":protocol", "websocket"), (":status", "200")]
    )
    changed = rng.choice(
        [
            {":scheme": f"http://{request.authority}/theirs/?"},
            {":scheme": "ftp"},
            {":authority": f"{request.authority}/theirs"},
            {":authority": f"a@{request.authority}"},
            {":path": ""},
        ]
    )
    at = rng.randrange(4)
    request.edit_pseudo = rng.choice(
        [
            lambda pseudo: [*pseudo[:at], extra, *pseudo[at:]],
            lambda pseudo: pseudo[:at] + pseudo[at + 1 :],
            lambda pseudo: [*pseudo[:at], ("x-note", "a"), *pseudo[at:]],
            lambda pseudo: list((dict(pseudo) | changed).items()),
        ]
    )


_EITHER = [
    *[listed_path, assembled_path] * 3,
    *[override_header, override_trailer, request_in_body, odd_length, length_and_coding] * 2,
    *(odd_method, hang_up, odd_trailer, odd_coding, injected_field, connection_names_a_field, expectation),
    *(upgrade, other_host),
]
HTTP1_MUTATIONS = [*_EITHER, odd_chunks, odd_chunks, odd_lines, odd_version, odd_coding]
HTTP2_MUTATIONS = [*_EITHER, odd_pseudo_headers, odd_pseudo_headers]
