package reply

import (
	"encoding/json"
	"encoding/json/jsontext"
	"slices"
	"strings"
)

// A schemaNode is the little of a JSON Schema that QwenXML and Gemma depend on.
type schemaNode struct {
	members map[string]jsontext.Value
	root    *schemaNode
}

func parseSchema(text string) *schemaNode {
	root := new(schemaNode).child([]byte(text))
	root.root = root
	return root
}

func (n *schemaNode) child(text []byte) *schemaNode {
	child := &schemaNode{root: n.root}
	_ = json.Unmarshal(text, &child.members) // all but an object says nothing
	return child
}

func (n *schemaNode) member(name string) *schemaNode { return n.child(n.members[name]) }

func (n *schemaNode) property(name string) *schemaNode { return n.member("properties").member(name) }

func (n *schemaNode) list(name string) (items []jsontext.Value) {
	if text, ok := n.members[name]; ok && json.Unmarshal(text, &items) != nil {
		return []jsontext.Value{text}
	}
	return items
}

var kindsOfType = map[string]string{
	"string": `"`, "integer": "0", "number": "0", "boolean": "tf", "null": "n", "object": "{", "array": "[",
}

// kinds returns the jsontext.Kind of each value that the schema names, once.
func (n *schemaNode) kinds(depth int) string {
	const deepest = 3 // a union of references to unions
	var kinds []byte
	for _, name := range n.texts("type") {
		kinds = append(kinds, kindsOfType[name]...)
	}
	for _, value := range n.list("enum") {
		kinds = append(kinds, byte(value.Kind()))
	}
	if value, ok := n.members["const"]; ok {
		kinds = append(kinds, byte(value.Kind()))
	}
	if depth < deepest {
		for _, branch := range slices.Concat(n.list("anyOf"), n.list("oneOf"), n.list("allOf")) {
			kinds = append(kinds, n.child(branch).kinds(depth+1)...)
		}
		if path, ok := strings.CutPrefix(unquote(string(n.members["$ref"])), "#/"); ok {
			target := n.root
			for name := range strings.SplitSeq(path, "/") {
				target = target.member(name)
			}
			kinds = append(kinds, target.kinds(depth+1)...)
		}
	}
	slices.Sort(kinds)
	return string(slices.Compact(kinds))
}

// bare reports whether a Grammar has the model write the value without quotation
// marks, as it was trained to: any string, or one from a list.
func (n *schemaNode) bare() bool {
	return n.hasOnly("type", "enum") && n.kinds(0) == `"`
}

// hasOnly reports whether the schema has no other keywords, notes for people aside.
func (n *schemaNode) hasOnly(keywords ...string) bool {
	keywords = append(keywords, "title", "description", "default", "examples")
	for keyword := range n.members {
		if !slices.Contains(keywords, keyword) {
			return false
		}
	}
	return true
}

func (n *schemaNode) texts(name string) (texts []string) {
	for _, value := range n.list(name) {
		texts = append(texts, unquote(string(value)))
	}
	return texts
}
