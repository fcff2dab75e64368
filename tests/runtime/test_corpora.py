"""A corpus is read as what it is, or refused."""

import json

from tests.support.command import RUN, CommandTest

LINES = (RUN.parent / "corpus.txt").read_text().splitlines()
RECORDS = [json.dumps({"id": i, "text": LINES[i % len(LINES)]}) + "\n" for i in range(3000)]


class Corpora(CommandTest):
    def train(self, name, content=None, *flags, **options):
        if content is not None:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content.encode(errors="surrogateescape"))
        return self.sbp("train", RUN, f"--set=data.text='{name}'", "--json", *flags, **options)

    def loss(self, *args):
        return json.loads(self.train(*args).stdout)["loss"]

    def test_json_lines_under_any_name(self):
        text = "".join(RECORDS[:50])
        expected = self.loss("a.jsonl", text)
        for name in ("a.jsonl.1", "a.jl", "part-00000", "a.txt"):
            self.assertEqual(self.loss(name, text), expected, name)
        self.assertEqual(self.loss("mac", text.replace("\n", "\r")), expected)
        self.assertNotEqual(self.loss("a.jl", None, "--set=data.format=text"), expected)

    def test_tables_and_json_documents_are_refused_and_prose_is_not(self):
        rows = [f'{i},"{line}\nmore"\n' for i, line in enumerate(LINES * 3)]
        for name, content, cause in (
            ("a.csv", "text\n" + "\n".join(LINES), "is a table"),
            ("part-00000", "id,text\n" + "".join(rows), "is a table"),
            (
                "b.txt",
                "".join(f"{i}\t{line}\r\n" for i, line in enumerate(LINES * 3)),
                "is a table",
            ),
            ("titled", "My export\nsep=;\n" + "".join(rows).replace(',"', ';"'), "is a table"),
            ("escaped", '7,"a \\"b, c"\n8,"d"\n' * 9, "is a table"),
            ("dump", json.dumps([{"text": line} for line in LINES]), "is one JSON array"),
            ("c.txt", json.dumps({"text": LINES}, indent=1), "a record on several lines"),
            ("d.txt", "".join(RECORDS).replace('"text"', '"body"'), 'has no "text"'),
        ):
            self.assertIn(cause, self.train(name, content, status=2).stderr, name)
        self.train("a.csv", None, "--set=data.format=text")
        self.train("prose", "[1] Well, well.\n{Of} course, yes.\nOne, two.\n\tThree, four.\n" * 9)
        self.train("log", "2026-01-31 12:00:00,123 INFO it has started\n" * 9)
        self.train("notes.json.2.md", '["The Tempest" was first played in 1611]\n' * 9)

    def test_two_stars_match_every_level_once(self):
        for name in ("deep/a.jsonl", "deep/x/b.jsonl", "deep/x/[y]/z/c.jsonl", "deep/.git/d.jsonl"):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text("".join(RECORDS[:10]))
        (self.folder / "deep/x/loop").symlink_to("..")
        size = 3 * len("".join(RECORDS[:10]))
        for pattern in ("deep/**/*.jsonl", "deep/**", "**/*.jsonl", "d*/**/**/*.jsonl"):
            self.assertIn(f"data: 3 files of text, {size:,} bytes", self.train(pattern).stderr)

    def test_a_few_bad_lines_are_skipped_named_and_counted(self):
        cut = [*RECORDS[:1234], RECORDS[1234][:25] + "\n", *RECORDS[1235:]]
        done = self.train("a.jsonl", "".join(cut), "--save=run", "--stop-after=3")
        self.assertEqual(done.stderr.count("skipped a.jsonl:1235: not valid JSON"), 1)
        self.assertEqual(json.loads(done.stdout)["skipped_lines"], 1)
        mended = self.train("a.jsonl", "".join(RECORDS), "--resume=run")
        self.assertIn("Reading goes on from where it was", mended.stderr)
        self.train("a.jsonl", "{\n" * 200 + "".join(RECORDS) * 9)
        latin = self.train("a.txt", "fine\n" * 500 + "caf\udce9\n").stderr
        self.assertIn("skipped a.txt:501: this line is not UTF-8", latin)
        many = "".join(r if i % 20 else "{\n" for i, r in enumerate(RECORDS, 1))
        self.assertRegex(
            self.train("a.jsonl", many, status=2).stderr,
            r"a.jsonl:20: .*Of 3000 lines, 150 cannot be read, and data.max_skipped allows 1%",
        )
        done = self.train("a.jsonl", many, "--set=data.max_skipped=0.06")
        self.assertEqual(done.stderr.count("skipped a.jsonl:"), 10)
        self.assertIn("skipped 150 lines of the corpus in all", done.stderr)

    def test_a_record_past_the_limit_is_found_before_any_block_is_read(self):
        with (self.folder / "a.jsonl").open("w") as file:
            file.write("".join(RECORDS) + '{"text": "')
            file.truncate(133 << 20)
        self.assertIn(
            "a.jsonl:3001: this record is longer than 128 MiB",
            self.train("a.jsonl", status=2).stderr,
        )
