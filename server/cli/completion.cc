#include "server/cli/completion.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "common/status.h"

namespace kvloft {
namespace {

// The script treats "=" specially, because Bash splits --flag=value into three words.
constexpr char kBashScript[] = R"(_kvloft() {
  local word=$${COMP_WORDS[COMP_CWORD]} before=$${COMP_WORDS[COMP_CWORD - 1]} words=
  if [[ $$word == = ]]; then
    word=
  elif [[ $$before == = ]]; then
    before=$${COMP_WORDS[COMP_CWORD - 2]}
  fi
  if ((COMP_CWORD == 1)); then
    words='$0 --help --version'
  else
    case "$${COMP_WORDS[1]} $$before" in
$1    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$$words" -- "$$word")
}
complete -F _kvloft kvloft
)";

// The script works both from $fpath and when it is sourced.
constexpr char kZshScript[] = R"(#compdef kvloft
_kvloft() {
  if ((CURRENT == 2)); then
    local -a subcommands=($0)
    _describe subcommand subcommands
    return
  fi
  shift words
  ((CURRENT--))
  case $$words[1] in
$1  esac
}
if [[ $$funcstack[1] == _kvloft ]]; then _kvloft "$$@"; else compdef _kvloft kvloft; fi
)";

bool NamesFile(absl::string_view value) { return value == "FILE" || value == "MODEL"; }
bool NamesFolder(absl::string_view value) { return value == "FOLDER"; }

// Returns the literal alternatives of a value, separated by spaces: "off" for "DURATION|off".
std::string LiteralWords(absl::string_view value) {
  std::vector<absl::string_view> words = absl::StrSplit(value, '|');
  std::erase_if(words, [](absl::string_view word) {
    return word.empty() || !absl::ascii_islower(word.front());
  });
  return absl::StrJoin(words, " ");
}

absl::string_view WithoutDefault(absl::string_view meaning) {
  return meaning.substr(0, meaning.find(" (default"));
}

std::string SingleQuoted(absl::string_view text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", R"('\'')"}}), "'");
}

std::string BashAction(absl::string_view value) {
  if (NamesFile(value)) return "compopt -o default";
  if (NamesFolder(value)) return "compopt -o dirnames";
  return "words=" + SingleQuoted(LiteralWords(value));
}

std::string BashCases(const CommandOutline& command) {
  std::string cases;
  std::vector<std::string> flags;
  for (const CommandOutline::Flag& flag : command.flags) {
    flags.push_back("--" + flag.name);
    if (flag.value.empty()) continue;
    absl::SubstituteAndAppend(&cases, "      '$0 --$1') $2 ;;\n", command.name, flag.name,
                              BashAction(flag.value));
  }
  std::string action = "words=" + SingleQuoted(absl::StrJoin(flags, " "));
  if (!command.operand.empty()) {
    action = absl::Substitute("if [[ $$word == -* ]]; then $0; else $1; fi", action,
                              BashAction(command.operand));
  }
  return cases + absl::Substitute("      '$0 '*) $1 ;;\n", command.name, action);
}

std::string BashScript(const std::vector<CommandOutline>& commands) {
  std::vector<std::string> names;
  std::string cases;
  for (const CommandOutline& command : commands) {
    names.push_back(command.name);
    cases += BashCases(command);
  }
  return absl::Substitute(kBashScript, absl::StrJoin(names, " "), cases);
}

std::string ZshEscaped(absl::string_view text) {
  return absl::StrReplaceAll(text, {{":", "\\:"}, {"[", "\\["}, {"]", "\\]"}});
}

// Returns the part of an _arguments specification that follows the flag's name.
std::string ZshValue(absl::string_view value) {
  std::string action = LiteralWords(value);
  action = action.empty() ? " " : absl::StrCat("(", action, ")");
  if (NamesFile(value)) action = "_files";
  if (NamesFolder(value)) action = "_files -/";
  return absl::StrCat(":", ZshEscaped(value), ":", action);
}

std::string ZshCase(const CommandOutline& command) {
  std::vector<std::string> specifications;
  for (const CommandOutline::Flag& flag : command.flags) {
    const std::string meaning = ZshEscaped(WithoutDefault(flag.meaning));
    specifications.push_back(SingleQuoted(
        flag.value.empty()
            ? absl::Substitute("--$0[$1]", flag.name, meaning)
            : absl::Substitute("*--$0=[$1]$2", flag.name, meaning, ZshValue(flag.value))));
  }
  if (!command.operand.empty()) {
    specifications.push_back(SingleQuoted("*" + ZshValue(command.operand)));
  }
  return absl::Substitute("    $0) _arguments $1 ;;\n", command.name,
                          absl::StrJoin(specifications, " \\\n      "));
}

std::string ZshScript(const std::vector<CommandOutline>& commands) {
  std::vector<std::string> names;
  std::string cases;
  for (const CommandOutline& command : commands) {
    names.push_back(SingleQuoted(absl::StrCat(command.name, ":", command.summary)));
    cases += ZshCase(command);
  }
  return absl::Substitute(kZshScript, absl::StrJoin(names, "\n      "), cases);
}

std::string FishAction(absl::string_view value) {
  if (NamesFile(value)) return "-F";
  if (NamesFolder(value)) return "-f -a '(__fish_complete_directories)'";
  return "-f -a " + SingleQuoted(LiteralWords(value));
}

std::string FishScript(const std::vector<CommandOutline>& commands) {
  std::string script = "complete -c kvloft -f\n";
  for (const CommandOutline& command : commands) {
    absl::SubstituteAndAppend(&script, "complete -c kvloft -n __fish_use_subcommand -a $0 -d $1\n",
                              command.name, SingleQuoted(command.summary));
    const std::string start =
        absl::Substitute("complete -c kvloft -n '__fish_seen_subcommand_from $0' ", command.name);
    for (const CommandOutline::Flag& flag : command.flags) {
      absl::StrAppend(&script, start, "-l ", flag.name, " -d ",
                      SingleQuoted(WithoutDefault(flag.meaning)),
                      flag.value.empty() ? "" : " -r " + FishAction(flag.value), "\n");
    }
    if (!command.operand.empty()) {
      absl::StrAppend(&script, start, FishAction(command.operand), "\n");
    }
  }
  return script;
}

}  // namespace

absl::StatusOr<std::string> CompletionScript(absl::string_view shell,
                                             const std::vector<CommandOutline>& commands) {
  if (shell == "bash") return BashScript(commands);
  if (shell == "zsh") return ZshScript(commands);
  if (shell == "fish") return FishScript(commands);
  return InvalidArgument("there is no completion for '", shell, "'; name one of ", kShells);
}

}  // namespace kvloft
