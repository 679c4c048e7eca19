kvloft_test(client kvloft_client)
add_dependencies(client_test kvloft)
