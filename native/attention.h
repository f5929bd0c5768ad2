#pragma once

#include "cache.h"

void attend(const Pass *pass, const AttendOp *op);
