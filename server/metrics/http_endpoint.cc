#include "server/metrics/http_endpoint.h"

#include <civetweb.h>

#include <cstring>

#include "absl/strings/match.h"
#include "common/status.h"
#include "server/metrics/prometheus_text.h"

namespace kvloft {
namespace {

// Civetweb reports why it could not start only through its log callback, on the thread that starts
// it.
thread_local std::string* start_error = nullptr;

int OnLog(const mg_connection*, const char* message) {
  if (start_error != nullptr && start_error->empty()) *start_error = message;
  return 1;
}

absl::Status StartError(const std::string& address, const std::string& logged) {
  if (absl::StrContains(logged, std::strerror(EADDRINUSE))) {
    return absl::AlreadyExistsError(absl::StrCat(
        address, " is already in use; stop what listens there, choose another port, or write off"));
  }
  if (address.starts_with('[') && mg_check_feature(MG_FEATURES_IPV6) == 0) {
    return InvalidArgument("cannot listen on ", address, ": this machine's civetweb library was ",
                           "built without IPv6; write an IPv4 address");
  }
  return InvalidArgument("cannot listen on ", address, " (", logged,
                         "); choose an address of this machine and a port that this user may open");
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpEndpoint>> HttpEndpoint::Start(const std::string& address) {
  [[maybe_unused]] static const unsigned initialised = mg_init_library(MG_FEATURES_IPV6);
  std::unique_ptr<HttpEndpoint> endpoint(new HttpEndpoint);
  // A silent client occupies a thread until the timeout. The timeout is short, so that probes still
  // get through.
  const char* options[] = {"listening_ports",    address.c_str(), "num_threads", "8",
                           "request_timeout_ms", "2000",          nullptr};
  const mg_callbacks callbacks = {.begin_request = OnRequest, .log_message = OnLog};
  std::string logged;
  start_error = &logged;
  endpoint->context_ = mg_start(&callbacks, endpoint.get(), options);
  start_error = nullptr;
  if (endpoint->context_ == nullptr) return StartError(address, logged);

  mg_server_port bound{};
  mg_get_server_ports(endpoint->context_, 1, &bound);
  endpoint->address_ = absl::StrCat(address.substr(0, address.rfind(':') + 1), bound.port);
  return endpoint;
}

HttpEndpoint::~HttpEndpoint() {
  if (context_ != nullptr) mg_stop(context_);
}

void HttpEndpoint::SetReady(ReadStats read_stats) {
  const MutexLock lock(mutex_);
  read_stats_ = std::move(read_stats);
  ready_ = read_stats_ != nullptr;
}

void HttpEndpoint::SetHealth(const absl::Status& health) {
  const MutexLock lock(health_mutex_);
  health_ = health;
}

int HttpEndpoint::OnRequest(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const absl::string_view method = request.request_method;
  const Response response = method == "GET" || method == "HEAD"
                                ? static_cast<HttpEndpoint*>(request.user_data)
                                      ->Respond(request.local_uri ? request.local_uri : "")
                                : Response{405, "use GET\n"};
  const std::string length = std::to_string(response.body.size());
  mg_response_header_start(connection, response.code);
  mg_response_header_add(connection, "Content-Type", "text/plain; version=0.0.4; charset=utf-8",
                         -1);
  mg_response_header_add(connection, "Content-Length", length.c_str(), -1);
  mg_response_header_add(connection, "Allow", "GET, HEAD", -1);
  mg_response_header_send(connection);
  if (method != "HEAD") mg_write(connection, response.body.data(), response.body.size());
  return response.code;
}

HttpEndpoint::Response HttpEndpoint::Respond(const std::string& path) {
  if (path == "/healthz") {
    const MutexLock lock(health_mutex_);
    if (health_.ok()) return {200, "ok\n"};
    return {503, absl::StrCat(health_.message(), "\n")};
  }
  if (path != "/metrics" && path != "/readyz") return {404, "try /metrics, /healthz or /readyz\n"};
  if (path == "/readyz" && ready_) return {200, "ok\n"};
  const MutexLock lock(mutex_);
  if (!read_stats_) return {503, "starting or stopping\n"};
  return {200, path == "/readyz" ? "ok\n" : PrometheusText(read_stats_())};
}

}  // namespace kvloft
