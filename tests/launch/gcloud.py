"""Stands in for `gcloud compute tpus`, with the commands, flags and states of version 528.

The folder $CLOUD holds one slice's state, a log of calls, and a home folder for each worker, whose
commands run on this machine. A flag or a step that the real one would refuse is refused here.
"""

import json
import os
import shutil
import subprocess
import sys

CLOUD = os.environ.get("CLOUD")
ZONE = "us-east5-b"
RUNTIMES = {
  "v4": "tpu-ubuntu2204-base",
  "v5litepod": "v2-alpha-tpuv5-lite",
  "v5p": "v2-alpha-tpuv5",
  "v6e": "v2-alpha-tpuv6e",
}
# The flags that each command takes. One that ends in = has a value.
FLAGS = {
  "queued-resources create": "--node-id= --accelerator-type= --runtime-version= --spot --reserved",
  "queued-resources delete": "--force",
  "queued-resources list": "--format=",
  "tpu-vm delete": "",
  "tpu-vm list": "--format=",
  "tpu-vm scp": "--worker= --internal-ip",
  "tpu-vm ssh": "--worker= --internal-ip --command=",
}


def require(condition, message):
  if not condition:
    sys.exit(f"ERROR: (gcloud) {message}")


def parse(arguments):
  command = " ".join(arguments[2:4])
  require(arguments[:2] == ["compute", "tpus"] and command in FLAGS, "Invalid choice.")
  known, flags, words = f"{FLAGS[command]} --zone= --project= --quiet".split(), {}, []
  for argument in arguments[4:]:
    if argument.startswith("-"):
      flag, equals, value = argument.partition("=")
      require(flag + equals in known, f"unrecognized arguments: {flag}")
      flags[flag[2:]] = value if equals else True
    else:
      words.append(argument)
  require(flags.get("zone") == ZONE, "The zone is missing or unknown.")
  return command, flags, words


def home(worker):
  return f"{CLOUD}/workers/{worker}"


def list_(state, flags, kind, field):
  require(flags["format"] == f"value(name.basename(),{field})", "The format is not stood in for.")
  if kind == "machines" and state["coming"]:  # Time passes with each look.
    state["machines"], state["request"] = state["coming"].pop(0)
  print(f"{state['name']}-other\tSUSPENDED")
  if state[kind]:
    print(f"{state['name']}\t{state[kind]}")


def create(state, flags):
  require(not (state["request"] or state["machines"]), "ALREADY_EXISTS")
  require(flags["node-id"] == state["name"], "Other node names are not stood in for.")
  require(not (flags.get("spot") and flags.get("reserved")), "INVALID_ARGUMENT: two tiers")
  family = flags["accelerator-type"].partition("-")[0]
  require(flags["runtime-version"] == RUNTIMES.get(family), "INVALID_ARGUMENT: the runtime")
  state["request"] = "ACCEPTED"
  state["coming"] = [[None, "WAITING_FOR_RESOURCES"], state["outcome"]]


def delete(state, flags, kind):
  require(flags.get("quiet"), "This prompt could not be answered: the session is not interactive.")
  require(state[kind], "NOT_FOUND")
  if kind == "machines":
    require(not state["request"], "FAILED_PRECONDITION: delete the queued resource instead.")
  else:
    require(flags.get("force") or not state["machines"], "FAILED_PRECONDITION: it has nodes.")
  state.update(machines=None, request=None, coming=[])
  shutil.rmtree(f"{CLOUD}/workers", ignore_errors=True)


def workers(state, flags):
  require(state["machines"] == "READY", f"This TPU has state {state['machines']}.")
  chosen = flags.get("worker", "0")
  chosen = range(state["workers"]) if chosen == "all" else [int(chosen)]
  require(max(chosen) < state["workers"], "There is no such worker.")
  for worker in chosen:
    os.makedirs(home(worker), exist_ok=True)
  return chosen


def ssh(state, flags):
  def start(worker):
    address = f"127.0.0.1:{state['port']}"
    environment = {
      **state["environment"],  # As with ssh, nothing of the caller's arrives.
      "HOME": home(worker),
      "HOSTNAME": f"w-{worker}",
      "JAX_COORDINATOR_ADDRESS": address,
      "JAX_COORDINATOR_BIND_ADDRESS": address,
      "JAX_NUM_PROCESSES": str(state["workers"]),
      "JAX_PROCESS_ID": str(worker),
    }
    command = ["bash", "--norc", "-c", flags["command"]]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=home(worker), env=environment, **pipes)

  # The real one repeats a command whose connection dropped, however far it had come.
  for _ in range(2 if state["drops"] and state["drops"] in flags["command"] else 1):
    processes = [start(worker) for worker in workers(state, flags)]
    for process in processes:  # Like ssh, it waits for all that still holds the output open.
      sys.stdout.buffer.write(process.communicate()[0])
  sys.exit(next((process.returncode for process in processes if process.returncode), 0))


def scp(state, flags, sources, target):
  for worker in workers(state, flags):
    require(os.path.isdir(f"{home(worker)}/{target}"), "scp: No such file or directory")
    for source in sources:
      shutil.copy(source, f"{home(worker)}/{target}")


def main():
  with open(f"{CLOUD}/calls.jsonl", "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
  with open(f"{CLOUD}/state.json") as file:
    state = json.load(file)
  command, flags, words = parse(sys.argv[1:])
  require(state["logged_in"], "You do not currently have an active account selected.")
  require(flags.get("project") == state["project"], "PERMISSION_DENIED on the project.")
  group, verb = command.split()
  kind, field = ("machines", "state") if group == "tpu-vm" else ("request", "state.state")
  if verb == "scp":
    name, _, target = words[-1].partition(":")
    require(name == state["name"], "NOT_FOUND")
    return scp(state, flags, words[:-1], target)
  require(words == ([] if verb == "list" else [state["name"]]), "NOT_FOUND")
  if verb == "ssh":
    return ssh(state, flags)
  if verb == "list":
    list_(state, flags, kind, field)
  elif verb == "create":
    create(state, flags)
  else:
    delete(state, flags, kind)
  with open(partial := f"{CLOUD}/state.{os.getpid()}", "w") as file:
    json.dump(state, file)
  os.replace(partial, f"{CLOUD}/state.json")


if __name__ == "__main__":
  main()
