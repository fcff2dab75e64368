import re

from tests.support.command import ROOT, CommandTest


class Help(CommandTest):
    def test_every_command_has_examples(self):
        commands = re.findall(r"^  (\w+) ", self.sbp("--help").stdout, re.MULTILINE)
        self.assertLessEqual({"plan", "diff", "export", "train"}, set(commands))
        for command in commands:
            self.assertRegex(self.sbp(command, "--help").stdout, rf"\n  .*sbp {command} ")

    def test_the_manual_page_and_the_schema_are_current(self):
        for tool, path in (
            ("write_manual", "docs/sbp.1"),
            ("write_schema", "configs/config.schema.json"),
        ):
            current = self.run_program(tool).stdout == (ROOT / path).read_text()
            self.assertTrue(current, f"run build/bin/{tool} > {path}")
