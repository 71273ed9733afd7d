package cluster

// AliasesAnnotation lists, with commas, further names under which cluster DNS answers for a
// Service in its namespace. Unlike a Service's name, one may have underscores and dots, and several Services may share it.
const AliasesAnnotation = "wherry.dev/dns-aliases"
