// Package wake rouses loops that look at the whole state in each pass, and so need no word of what changed.
package wake

import "k8s.io/client-go/tools/cache"

// A Signal wakes one receiver, once, however often it is raised in the meantime.
type Signal chan struct{}

// New returns a Signal that has not been raised.
func New() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// OnChange has an informer call changed for each object that is added, updated or deleted.
func OnChange(changed func()) cache.ResourceEventHandlerFuncs {
	return cache.ResourceEventHandlerFuncs{
		AddFunc: func(any) { changed() }, UpdateFunc: func(_, _ any) { changed() }, DeleteFunc: func(any) { changed() },
	}
}

// OnChangeOf is OnChange for the object of one name.
func OnChangeOf(name string, changed func()) cache.ResourceEventHandler {
	return cache.FilteringResourceEventHandler{Handler: OnChange(changed), FilterFunc: func(obj any) bool {
		key, err := cache.DeletionHandlingObjectToName(obj)
		return err == nil && key.Name == name
	}}
}
