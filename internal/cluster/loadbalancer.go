package cluster

// The built-in load balancer is the nodes themselves. The controller gives a Service the condition, each
// agent opens the Service's ports if it can and lists it in the annotation, and the controller publishes
// the addresses of those nodes.
const (
	// LoadBalancerCondition is on the Services that the built-in load balancer has taken on.
	LoadBalancerCondition = "wherry.dev/LoadBalancer"

	// BalancedAnnotation holds, with commas, the address at which a Node serves and then the UIDs of the
	// Services whose ports it has opened. It is absent if there are none.
	BalancedAnnotation = "wherry.dev/balanced-services"
)
