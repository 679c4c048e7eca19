"""./dev test-deploy installs the tools that the tests in cluster/ need, and sets the variable."""

import os

collect_ignore = [] if os.environ.get("KVLOFT_TEST_DEPLOY") else ["cluster"]
