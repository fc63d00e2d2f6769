#include "hosts/child.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <chrono>
#include <cstring>

#include "hosts/files.h"

extern char** environ;

namespace ort_recurrent::hosts {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::seconds kTimeLimit{300};

// Python runs isolated, so it is told which package we belong to. It closes the host's files before
// ORT opens any of its own.
constexpr char kProgram[] =
    "import os, sys\n"
    "os.closerange(3, os.sysconf('SC_OPEN_MAX'))\n"
    "site = sys.argv.pop(1)\n"
    "if site not in sys.path: sys.path.insert(0, site)\n"
    "from ort_recurrent.runtime.hosts.child import main\n"
    "main()";

// A host may reap its children itself, so only the answer says how this one did.
class Child {
 public:
  Child(const Strings& command, int channel) {
    std::vector<char*> arguments, environment;
    for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
    for (char** entry = environ; entry && *entry; ++entry) {
      if (!std::string_view(*entry).starts_with("LD_")) environment.push_back(*entry);
    }
    arguments.push_back(nullptr);
    environment.push_back(nullptr);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, channel, STDIN_FILENO);
    for (const int unused : {STDOUT_FILENO, STDERR_FILENO})
      posix_spawn_file_actions_addopen(&files, unused, "/dev/null", O_WRONLY, 0);
    const int error =
        posix_spawn(&id_, arguments[0], &files, nullptr, arguments.data(), environment.data());
    posix_spawn_file_actions_destroy(&files);
    if (error) Fail(command[0], " did not start: ", std::strerror(error));
  }
  Child(const Child&) = delete;

  ~Child() {
    if (!has_answered && waitpid(id_, nullptr, WNOHANG) == 0) kill(id_, SIGKILL);
    while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) continue;
  }

  bool has_answered = false;

 private:
  pid_t id_;
};

void WaitFor(int channel, short event, Clock::time_point deadline) {
  for (pollfd wanted{channel, event, 0}; poll(&wanted, 1, 1000) <= 0;) {
    if (Clock::now() > deadline) Fail("the graph pass took more than ", kTimeLimit.count(), " s");
  }
}

bool MayGoOn(ssize_t count) {
  return count > 0 || (count < 0 && (errno == EINTR || errno == EAGAIN));
}

// It stops early if the child has. Unlike a pipe, a socket can do so without a signal.
void Send(int channel, const Message& model, Clock::time_point deadline) {
  for (std::string_view piece : model.Pieces()) {
    while (!piece.empty()) {
      WaitFor(channel, POLLOUT, deadline);
      const ssize_t count = send(channel, piece.data(), piece.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      if (!MayGoOn(count)) return;
      if (count > 0) piece.remove_prefix(size_t(count));
    }
  }
  shutdown(channel, SHUT_WR);
}

// The answer starts with its length. The end of the stream would not do: a host that forks keeps it
// open.
std::string Receive(int channel, Clock::time_point deadline) {
  std::string answer, block(size_t{256} << 10, '\0');
  for (;;) {
    WaitFor(channel, POLLIN, deadline);
    const ssize_t count = recv(channel, block.data(), block.size(), MSG_DONTWAIT);
    if (!MayGoOn(count)) return {};
    if (count > 0) answer.append(block, 0, size_t(count));
    uint64_t length;
    if (answer.size() < sizeof length) continue;
    std::memcpy(&length, answer.data(), sizeof length);
    if (answer.size() - sizeof length == length) return std::move(answer.erase(0, sizeof length));
  }
}

}  // namespace

std::string AskChild(const fs::path& python, const Strings& arguments, const Message& model) {
#if defined(SOCK_CLOEXEC)
  constexpr int kType = SOCK_STREAM | SOCK_CLOEXEC;
#else
  constexpr int kType = SOCK_STREAM;
#endif
  int ends[2];
  if (socketpair(AF_UNIX, kType, 0, ends)) Fail("no child can start: ", std::strerror(errno));
  Descriptor ours(ends[0]), theirs(ends[1]);
  Strings command = {python, "-I", "-c", kProgram, OwnLibrary().parent_path().parent_path()};
  command.insert(command.end(), arguments.begin(), arguments.end());
  Child child(command, theirs.number);
  theirs.Close();

  const Clock::time_point deadline = Clock::now() + kTimeLimit;
  Send(ours.number, model, deadline);
  std::string answer = Receive(ours.number, deadline);
  child.has_answered = !answer.empty();
  return answer;
}

}  // namespace ort_recurrent::hosts
