PRAGMA user_version = 1;
CREATE TABLE done (task TEXT PRIMARY KEY, result TEXT NOT NULL);
INSERT INTO done VALUES (
    '{"id":"a","command":["false"]}',
    '{"v": 1, "id": "a", "run": "c9ceef437876", "exit_code": 0, "timed_out": false, "stdout": "", "stderr": "", "blocked": [], "held": false, "error": null}'
);
