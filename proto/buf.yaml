version: v2
lint:
  use: [STANDARD]
  except:
    # The services are kvloft.v1.Cache, Admin and Peer.
    - SERVICE_SUFFIX
    # Each enum lies inside a message, which scopes its values already.
    - ENUM_VALUE_PREFIX
  ignore_only:
    # A store that names no stage is a whole one.
    ENUM_ZERO_VALUE_SUFFIX: [kvloft/v1/kvloft.proto]
breaking:
  use: [FILE]
