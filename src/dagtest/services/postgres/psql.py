"""Takes psql's place on a task's PATH, and starts the real one with a stand-in's socket in place of its host."""

import json
import os
import re
import sys


def diverted(argument: str, before: str, host: str, folder: str) -> str:
    name = re.escape(host)
    if re.match(rf"(?i)(-d|--dbname=)?postgres(ql)?://([^/]*@)?{name}(:\d+)?([/?]|$)", argument):
        return f"{argument}{'&' if '?' in argument else '?'}host={folder}"
    if before in ("-h", "--host"):
        return folder if argument.lower() == host.lower() else argument
    if before in ("-c", "--command"):
        return argument
    return re.sub(rf"(?i)(^-h|^--host=|\bhost *= *'?){name}(?![\w.-])", lambda found: found[1] + folder, argument)


if __name__ == "__main__":
    folders, *command = sys.argv[1:]
    for host, folder in json.loads(folders).items():
        if folder:
            command = [
                diverted(each, before, host, folder) for before, each in zip(["", *command], command, strict=False)
            ]
            if os.environ.get("PGHOST", "").lower() == host.lower():
                os.environ["PGHOST"] = folder
    os.execv(command[0], command)
