// The command line of `kvloft`.
#include <CLI/CLI.hpp>
#include <functional>
#include <iostream>

#include "absl/strings/str_format.h"
#include "common/address.h"
#include "common/credential_flags.h"
#include "common/duration.h"
#include "common/exit_on_shortage.h"
#include "common/status.h"
#include "server/cli/commands.h"
#include "server/cli/completion.h"
#include "server/config/config.h"
#include "server/config/suggestion.h"

namespace kvloft {
namespace {

// The chosen subcommand sets this action, which returns the exit status.
using Run = std::function<int()>;

constexpr char kExamples[] = R"(Examples:
  kvloft serve                 Start with a memory pool that fits this machine
  kvloft status --watch        Follow hits, occupancy and drops
  kvloft drain                 Wait until what is stored has reached every tier
  kvloft plan --help           Find out whether offloading will pay
  kvloft doctor                Check this machine, and explain a low hit rate
  kvloft serve --help          See a subcommand's options

Exit status: 0 success, 1 failure, 2 bad usage or configuration.)";

constexpr char kServeExamples[] = R"(
Examples:
  kvloft serve --memory 64GiB --tier type=disk,path=/mnt/nvme0/kvloft,size=7TB
  kvloft serve --tier type=disk,path=/mnt/nvme0/kvloft,path=/mnt/nvme1/kvloft
  kvloft serve --config /etc/kvloft/kvloft.yaml --check)";

constexpr char kStatusExamples[] = R"(Examples:
  kvloft status --watch
  kvloft status --address unix:///run/kvloft/kvloft.sock --json)";

constexpr char kDrainExamples[] = R"(Examples:
  kvloft drain
  kvloft drain --timeout 20s)";

constexpr char kPurgeExamples[] = R"(Examples:
  kvloft purge --namespace Qwen3ForCausalLM
  kvloft purge --tenant search
  kvloft purge --all)";

constexpr char kRetireExamples[] = R"(Examples:
  kvloft retire /mnt/nvme3/kvloft
  kvloft retire s3://kv/old)";

constexpr char kDoctorExamples[] = R"(Examples:
  kvloft doctor
  kvloft doctor --config /etc/kvloft/kvloft.yaml
  kvloft doctor --gpu --size 1GiB)";

constexpr char kCompletionExamples[] = R"(Examples:
  source <(kvloft completion bash)
  source <(kvloft completion zsh)
  kvloft completion fish | source)";

constexpr char kFsckExamples[] = R"(Examples:
  kvloft fsck /mnt/nvme0/kvloft
  kvloft fsck --config /etc/kvloft/kvloft.yaml --json

It changes nothing, and may run beside the daemon.
Exit status: 0 all is intact, 1 damage or a failure, 2 bad usage or not a tier of this version.)";

constexpr char kPlanExamples[] = R"(Examples:
  kvloft plan --model Qwen/Qwen3-32B --tp 2
  kvloft plan --model Qwen/Qwen3-32B --tp 2 --gpu-kv 35GiB --server http://127.0.0.1:8000 \
      --users 32 --context 48k --tier type=disk,path=/mnt/nvme0/kvloft,size=7TB --html plan.html)";

std::string KeyLines(const std::vector<KeyHelp>& keys) {
  std::string lines;
  for (const KeyHelp& key : keys) {
    absl::StrAppendFormat(&lines, "  %-27s %s\n", key.name + "=" + key.value, key.meaning);
  }
  return lines + "\n";
}

std::string ServeFooter() {
  std::string footer;
  for (const TierType& type : TierTypes()) {
    absl::StrAppend(&footer, "Keys of --tier type=", type.name, " (", type.summary, "):\n",
                    KeyLines(TierKeys(type)));
  }
  absl::StrAppend(&footer, "Keys of --tenant:\n", KeyLines(TenantKeys()));
  return absl::StrCat(footer, "The default socket is ", DefaultSocketAddress(), ".\n",
                      kServeExamples);
}

// Without this check, an empty $POOL in "--memory-path $POOL --check" would name a folder
// "--check".
std::string RefuseOptionAsValue(const std::string& value) {
  return value.starts_with("--") ? "the value is missing before " + value : "";
}

// The flag takes one value each time it is given. The schema validates the values and their number
// later.
void AddFlagOfSchema(CLI::App& command, const KeyHelp& key) {
  if (key.is_switch) {
    command.add_flag("--" + key.name)->description(key.meaning);
    return;
  }
  command.add_option("--" + key.name)
      ->description(key.meaning)
      ->type_name(key.value)
      ->check(RefuseOptionAsValue)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

// Collects the values of those flags of the schema that `command` has.
ConfigArguments ConfigArgumentsOf(const CLI::App& command) {
  const auto values_of = [&command](const std::string& name) {
    const CLI::Option* option = command.get_option_no_throw("--" + name);
    return option == nullptr ? std::vector<std::string>() : option->results();
  };
  ConfigArguments arguments;
  for (const std::string& path : values_of("config")) arguments.config_path = path;
  for (const KeyHelp& key : DaemonKeys()) {
    const std::vector<std::string> values = values_of(key.name);
    if (!values.empty()) arguments.settings.push_back({.key = key.name, .values = values});
  }
  for (const ListKey& list : ListKeys()) arguments.lists[list.name] = values_of(list.item);
  return arguments;
}

void AddServeCommand(CLI::App& app, Run& run) {
  CLI::App* serve = app.add_subcommand("serve", "Run the daemon");
  for (const KeyHelp& key : DaemonKeys()) AddFlagOfSchema(*serve, key);
  for (const ListKey& list : ListKeys()) {
    AddFlagOfSchema(*serve, {list.item, "KEY=VALUE,...", list.meaning});
  }
  serve->add_option("--config")
      ->description("The same keys as YAML; flags win")
      ->option_text("FILE");
  serve->add_flag("--check")->description("Validate the settings, print them and exit");
  serve->footer(ServeFooter());
  serve->callback([serve, &run] {
    const ServeArguments arguments{.config = ConfigArgumentsOf(*serve),
                                   .check = serve->count("--check") > 0};
    run = [arguments] { return ExitStatus(RunServe(arguments)); };
  });
}

absl::Duration ReadTimeout(const std::string& text) {
  const absl::StatusOr<absl::Duration> timeout = ParseDuration(text);
  if (timeout.ok()) return *timeout;
  throw CLI::ValidationError("--timeout", std::string(timeout.status().message()));
}

// Adds a subcommand that calls a running daemon, with the options that all such commands share.
template <typename Arguments>
std::pair<CLI::App*, std::shared_ptr<Arguments>> AddClientCommand(
    CLI::App& app, const std::string& name, const std::string& summary,
    absl::Status (*action)(const Arguments&), Run& run) {
  const auto arguments = std::make_shared<Arguments>(Arguments{.address = DefaultClientAddress()});
  CLI::App* command = app.add_subcommand(name, summary);
  command
      ->add_option("--address", arguments->address,
                   "unix://PATH or HOST:PORT (default: $KVLOFT_ADDRESS, or else " +
                       DefaultSocketAddress() + ")")
      ->option_text("ADDRESS");
  command
      ->add_option_function<std::string>(
          "--timeout",
          [arguments](const std::string& text) { arguments->timeout = ReadTimeout(text); },
          "How long to wait (default: " + absl::FormatDuration(arguments->timeout) + ")")
      ->option_text("DURATION");
  AddCredentialFlags(*command);
  command->callback([=, &run] { run = [=] { return ExitStatus(action(*arguments)); }; });
  return {command, arguments};
}

void AddFsckCommand(CLI::App& app, Run& run) {
  CLI::App* fsck =
      app.add_subcommand("fsck", "Verify every stored chunk, and name what is damaged");
  const auto arguments = std::make_shared<FsckArguments>();
  fsck->add_option("FOLDER", arguments->folders, "The path of a tier or of the pool; may repeat")
      ->type_name("FOLDER");
  AddFlagOfSchema(*fsck, {"tier", "KEY=VALUE,...", "As for 'kvloft serve'; may repeat"});
  AddFlagOfSchema(*fsck, {"memory-path", "FOLDER", "As for 'kvloft serve'"});
  fsck->add_option("--config")->description("Check its pool and its tiers")->option_text("FILE");
  fsck->add_flag("--json", arguments->json, "Print one line of JSON");
  fsck->footer(kFsckExamples);
  fsck->callback([fsck, arguments, &run] {
    arguments->config = ConfigArgumentsOf(*fsck);
    run = [arguments] { return ExitStatus(RunFsck(*arguments)); };
  });
}

void AddPlanCommand(CLI::App& app, Run& run) {
  CLI::App* plan = app.add_subcommand("plan", "Predict whether offloading will pay, and on what");
  for (const KeyHelp& key : PlanKeys()) AddFlagOfSchema(*plan, key);
  plan->add_flag("--json")->description("Print JSON in place of tables");
  plan->footer(kPlanExamples);
  plan->callback([plan, &run] {
    PlanArguments arguments{.json = plan->count("--json") > 0};
    for (const KeyHelp& key : PlanKeys()) {
      const std::vector<std::string>& values = plan->get_option("--" + key.name)->results();
      if (!values.empty()) arguments.settings.push_back({.key = key.name, .values = values});
    }
    run = [arguments] { return ExitStatus(RunPlan(arguments)); };
  });
}

void AddDoctorCommand(CLI::App& app, Run& run) {
  const auto [doctor, arguments] = AddClientCommand(
      app, "doctor", "Check this machine, and explain a daemon's low hit rate", RunDoctor, run);
  doctor->add_flag("--json", arguments->json, "Print JSON");
  doctor->add_option("--config")
      ->description("The daemon's settings, to check")
      ->option_text("FILE");
  AddFlagOfSchema(*doctor, {"memory", "SIZE", "As for 'kvloft serve'"});
  AddFlagOfSchema(*doctor, {"memory-path", "FOLDER", "As for 'kvloft serve'"});
  AddFlagOfSchema(*doctor, {"tier", "KEY=VALUE,...", "As for 'kvloft serve'; may repeat"});
  CLI::Option* gpu = doctor->add_flag(
      "--gpu", arguments->gpu,
      "Start a daemon, send data through it and back on each GPU, and report the bandwidth");
  doctor
      ->add_option("--size", arguments->size, "How much each transfer moves; the pool is twice it")
      ->type_name("SIZE")
      ->capture_default_str()
      ->needs(gpu);
  doctor->footer(kDoctorExamples);
  doctor->parse_complete_callback(
      [command = doctor, all = arguments] { all->config = ConfigArgumentsOf(*command); });
}

void AddPurgeCommand(CLI::App& app, Run& run) {
  const auto [purge, arguments] =
      AddClientCommand(app, "purge", "Erase chunks from every tier, for good", RunPurge, run);
  purge->add_option("--namespace", arguments->name, "Those of this name, whatever the fingerprint")
      ->option_text("NAME")
      ->check(RefuseOptionAsValue);
  purge->add_option("--tenant", arguments->tenant, "Those of this tenant")
      ->option_text("NAME")
      ->check(RefuseOptionAsValue);
  purge->add_flag("--all", arguments->all, "Those of every namespace and tenant");
  purge->footer(kPurgeExamples);
}

void AddRetireCommand(CLI::App& app, Run& run) {
  const auto [retire, arguments] = AddClientCommand(
      app, "retire", "Have purges no longer wait for storage that is gone for good", RunRetire,
      run);
  retire
      ->add_option("location", arguments->location,
                   "The path, URL or peer's address that a purge or the status names")
      ->option_text("LOCATION")
      ->required();
  retire->footer(kRetireExamples);
}

void AddStatusCommand(CLI::App& app, Run& run) {
  const auto [status, arguments] = AddClientCommand(
      app, "status", "Show the tiers, engines and namespaces of a daemon", RunStatus, run);
  status->add_flag("--json", arguments->json, "Print one line of JSON");
  status->add_flag("--watch", arguments->watch, "Repeat every second, until interrupted");
  status->footer(kStatusExamples);
}

CommandOutline OutlineOf(const CLI::App& command) {
  CommandOutline outline{.name = command.get_name(), .summary = command.get_description()};
  for (const CLI::Option* option : command.get_options()) {
    std::string value = option->get_option_text();
    if (value.empty() && option->get_items_expected_max() > 0) value = option->get_type_name();
    if (option->get_positional()) {
      outline.operand = value;
    } else {
      outline.flags.push_back({option->get_single_name(), value, option->get_description()});
    }
  }
  return outline;
}

absl::Status PrintCompletion(const CLI::App& app, const std::string& shell) {
  std::vector<CommandOutline> commands;
  for (const CLI::App* each : app.get_subcommands(nullptr)) commands.push_back(OutlineOf(*each));
  KVLOFT_ASSIGN_OR_RETURN(const std::string script, CompletionScript(shell, commands));
  std::cout << script;
  return absl::OkStatus();
}

void AddCompletionCommand(CLI::App& app, Run& run) {
  CLI::App* completion = app.add_subcommand("completion", "Print a shell's completion script");
  const CLI::Option* shell = completion->add_option("SHELL")->type_name(kShells)->required();
  completion->footer(kCompletionExamples);
  completion->callback([&app, shell, &run] {
    run = [&app, shell] { return ExitStatus(PrintCompletion(app, shell->results().front())); };
  });
}

void AddCommands(CLI::App& app, Run& run) {
  AddServeCommand(app, run);
  AddStatusCommand(app, run);
  AddClientCommand(app, "drain", "Wait until what is stored has reached every tier", RunDrain, run)
      .first->footer(kDrainExamples);
  AddFsckCommand(app, run);
  AddPlanCommand(app, run);
  AddPurgeCommand(app, run);
  AddRetireCommand(app, run);
  AddDoctorCommand(app, run);
  AddCompletionCommand(app, run);
}

// Returns an error that names the first word that the parser did not recognise.
absl::Status UnknownWord(const CLI::App& app) {
  const CLI::App& command =
      app.remaining_size() > 0 || app.get_subcommands().empty() ? app : *app.get_subcommands()[0];
  const std::string word = app.remaining(true).front();
  std::vector<std::string> known;
  if (word.starts_with("-")) {
    for (const CLI::Option* option : command.get_options()) known.push_back(option->get_name());
    const std::string flag = word.substr(0, word.find('='));
    return InvalidArgument("unknown option '", flag, "' of '", command.get_name(), "'; ",
                           Suggest(flag, known));
  }
  if (&command != &app) {
    return InvalidArgument("unexpected argument '", word, "'; each value follows its own option, ",
                           "and one with a space needs quotes; see 'kvloft ", command.get_name(),
                           " --help'");
  }
  for (const CLI::App* each : app.get_subcommands(nullptr)) known.push_back(each->get_name());
  return InvalidArgument("unknown subcommand '", word, "'; ", Suggest(word, known));
}

int Main(int argc, char** argv) {
  ExitOnShortage(ExitStatus);
  CLI::App app("kvloft: a KV cache daemon for LLM serving", "kvloft");
  app.set_version_flag("--version", "kvloft " KVLOFT_VERSION, "Print the version and exit");
  app.require_subcommand(0, 1);
  Run run;
  AddCommands(app, run);
  app.footer(kExamples);  // Subcommands would inherit it if it were set before them.
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    if (!app.remaining(true).empty()) return ExitStatus(UnknownWord(app));
    return ExitStatus(InvalidArgument(error.what(), "; see --help"));
  }
  if (run) return run();
  std::cerr << app.help();
  return ExitStatus(InvalidArgument("name a subcommand"));
}

}  // namespace
}  // namespace kvloft

int main(int argc, char** argv) { return kvloft::Main(argc, argv); }
