version: "2"
run:
  tests: true
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, misspell, nolintlint, unconvert, usestdlibvars]
  exclusions:
    presets: [std-error-handling]
    rules:
      # A server must handle the stable API's deprecated fields.
      - {linters: [staticcheck], text: 'SA1019: \(k8s\.io/api/core/v1\.\w+\)\.\w+ is deprecated'}
  settings:
    depguard:
      rules:
        everywhere:
          deny:
            - {pkg: k8s.io/kubernetes, desc: being smaller than it is the product}
        controllers:
          files: ["**/controllers/**", "!$test"]
          deny:
            - {pkg: wherry.dev/wherry/apiserver, desc: the API is the only channel between the parts}
            - {pkg: wherry.dev/wherry/nodeagent, desc: the API is the only channel between the parts}
        nodeagent:
          files: ["**/nodeagent/**", "!$test"]
          deny:
            - {pkg: wherry.dev/wherry/apiserver, desc: the API is the only channel between the parts}
            - {pkg: wherry.dev/wherry/controllers, desc: the API is the only channel between the parts}
        docker:
          files: ["!**/nodeagent/docker/**", "!$test"]
          deny:
            - {pkg: github.com/moby/moby, desc: Docker's types stay inside nodeagent/docker}
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [wherry.dev/wherry]
