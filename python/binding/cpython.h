#pragma once

// The part of CPython's stable ABI that we use, as of 3.10. It is declared here, with objects left
// opaque, so that one build serves every interpreter and needs no Python headers.

#include <cstddef>

extern "C" {

struct PyObject;
struct PyThreadState;

struct PyMethodDef {
  static constexpr int kFastCall = 0x80;

  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, std::ptrdiff_t count);
  int flags;
  const char* doc;
};

extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
extern PyObject PyLong_Type, PyFloat_Type, PyUnicode_Type;

PyObject* Py_NewRef(PyObject* object);
void Py_DecRef(PyObject* object);
PyObject* Py_BuildValue(const char* format, ...);
PyObject* PyErr_Occurred();
void PyErr_Clear();
PyThreadState* PyEval_SaveThread();
void PyEval_RestoreThread(PyThreadState* state);

PyObject* PyObject_Type(PyObject* object);
PyObject* PyObject_GetAttr(PyObject* object, PyObject* name);
PyObject* PyObject_CallNoArgs(PyObject* function);
PyObject* PyObject_CallFunctionObjArgs(PyObject* function, ...);

PyObject* PyBytes_FromStringAndSize(const char* bytes, std::ptrdiff_t size);
PyObject* PyCFunction_NewEx(PyMethodDef* definition, PyObject* self, PyObject* module);
void* PyCapsule_GetPointer(PyObject* capsule, const char* name);
double PyFloat_AsDouble(PyObject* number);
long long PyLong_AsLongLong(PyObject* number);
long long PyLong_AsLongLongAndOverflow(PyObject* number, int* overflow);
void* PyLong_AsVoidPtr(PyObject* number);
PyObject* PyMapping_GetItemString(PyObject* mapping, const char* key);
PyObject* PyUnicode_InternFromString(const char* text);
const char* PyUnicode_AsUTF8AndSize(PyObject* text, std::ptrdiff_t* size);

PyObject* PyTuple_New(std::ptrdiff_t size);
std::ptrdiff_t PyTuple_Size(PyObject* tuple);
PyObject* PyTuple_GetItem(PyObject* tuple, std::ptrdiff_t position);
int PyTuple_SetItem(PyObject* tuple, std::ptrdiff_t position, PyObject* stolen);

}  // extern "C"
