// Package table turns objects into the rows that kubectl prints.
package table

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"
)

// A Cell is one value of a row, with the column that it belongs to.
type Cell struct {
	column metav1.TableColumnDefinition
	value  any
}

// A Row has the same columns for every object of a kind, the empty object included.
type Row []Cell

// Wide makes a cell show only with -o wide.
func (c Cell) Wide() Cell {
	c.column.Priority = 1
	return c
}

// Text is a cell of text.
func Text[T ~string](name string, value T) Cell {
	return Cell{metav1.TableColumnDefinition{Name: name, Type: "string"}, string(value)}
}

// Textf is a cell of formatted text.
func Textf(name, format string, args ...any) Cell { return Text(name, fmt.Sprintf(format, args...)) }

// OrNone is a cell of text that reads <none> when empty.
func OrNone[T ~string](name string, value T) Cell { return Text(name, cmp.Or(value, "<none>")) }

// Optional is a cell of text that reads <unset> when nil.
func Optional[T ~string](name string, value *T) Cell { return Text(name, ptr.Deref(value, "<unset>")) }

// List is a cell of values with commas between them.
func List(name string, values []string) Cell { return OrNone(name, strings.Join(values, ",")) }

// Number is a cell with a count.
func Number[T ~int | ~int32 | ~int64](name string, value T) Cell {
	return Cell{metav1.TableColumnDefinition{Name: name, Type: "integer"}, int64(value)}
}

// Bool is a cell with a truth value.
func Bool(name string, value bool) Cell {
	return Cell{metav1.TableColumnDefinition{Name: name, Type: "boolean"}, value}
}

// Name is the cell with the object's name.
func Name(obj metav1.Object) Cell {
	return Cell{metav1.TableColumnDefinition{Name: "Name", Type: "string", Format: "name"}, obj.GetName()}
}

// Age is the cell with the time since the object was created.
func Age(obj metav1.Object) Cell { return Text("Age", Since(obj.GetCreationTimestamp().Time)) }

// CreatedAt is the cell with the time of the object's creation.
func CreatedAt(obj metav1.Object) Cell {
	return Text("Created At", obj.GetCreationTimestamp().UTC().Format(time.RFC3339))
}

// Since says briefly how long ago t was.
func Since(t time.Time) string {
	if t.IsZero() {
		return "<unknown>"
	}
	return duration.HumanDuration(time.Since(t))
}

// Abridge lists the first few values and counts the rest.
func Abridge(values []string) string {
	const shown = 3
	if len(values) <= shown {
		return strings.Join(values, ",")
	}
	return fmt.Sprintf("%s + %d more...", strings.Join(values[:shown], ","), len(values)-shown)
}

// A Convertor makes tables of one kind.
type Convertor[T runtime.Object] struct {
	// Empty is an object from whose row the headings are taken.
	Empty T
	Row   func(T) Row
}

// ConvertToTable accepts an object or a list.
func (c Convertor[T]) ConvertToTable(_ context.Context, obj, options runtime.Object) (*metav1.Table, error) {
	table := &metav1.Table{Rows: []metav1.TableRow{}}
	if opts, ok := options.(*metav1.TableOptions); !ok || opts == nil || !opts.NoHeaders {
		for _, cell := range c.Row(c.Empty) {
			table.ColumnDefinitions = append(table.ColumnDefinitions, cell.column)
		}
	}
	add := func(item runtime.Object) error {
		typed, ok := item.(T)
		if !ok {
			return fmt.Errorf("cannot print a %T as a %T", item, c.Empty)
		}
		row := metav1.TableRow{Object: runtime.RawExtension{Object: item}}
		for _, cell := range c.Row(typed) {
			row.Cells = append(row.Cells, cell.value)
		}
		table.Rows = append(table.Rows, row)
		return nil
	}
	if list, ok := obj.(metav1.ListInterface); ok {
		table.ResourceVersion, table.Continue, table.RemainingItemCount = list.GetResourceVersion(), list.GetContinue(), list.GetRemainingItemCount()
		return table, meta.EachListItem(obj, add)
	}
	if single, ok := obj.(metav1.Object); ok {
		table.ResourceVersion = single.GetResourceVersion()
	}
	return table, add(obj)
}
